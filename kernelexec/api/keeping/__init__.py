"""Where sessions are kept between their uses, and found again by id: in this process, or by a server."""
