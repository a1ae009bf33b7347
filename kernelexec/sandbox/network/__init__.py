"""The ways out of a sandbox: ports that the host serves on its loopback, and the proxy."""
