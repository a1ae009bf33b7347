"""Images: their specs and locks, how they are built, and extra packages."""
