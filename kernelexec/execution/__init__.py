"""One cell: the channel to its kernel, its streams and deadline, and how they become a Result."""
