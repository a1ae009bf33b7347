"""The snapshot's file. The host reads only its frame, manifest and history; the rest is opened in a sandbox."""
