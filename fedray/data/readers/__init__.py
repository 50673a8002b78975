"""Each format of data has one reader here, and `sources.py` lists them.

A reader gives a `Found`, as in `found.py`. `assembly.py` then applies the rules for labels and pixels to all alike.
"""
