"""The server and the clients share these: the experiment, the requests, and the pool that carries them."""
