"""The public interface. It is written once, as async, over any backend."""
