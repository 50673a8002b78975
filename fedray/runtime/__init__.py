"""Where the server and the clients run. Only this package imports Ray."""
