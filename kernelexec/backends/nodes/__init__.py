"""A local backend in another process, which Ray and the workers of a large machine both use."""
