"""The backend that runs cells on this machine: its pool, spares and sessions."""
