"""Secure aggregation by SecAgg+ (Bonawitz et al., 2017; Bell et al., 2020), against an honest but curious server.

`participant.py` is a client's side, and `summation.py` the server's.
"""
