"""This code runs in the server actor, which never loads PyTorch."""
