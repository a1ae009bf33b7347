"""The runtimes behind the Docker API: Docker, Podman and gVisor."""
