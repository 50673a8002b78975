"""Each format of data has one reader here, and `sources.py` lists them.

A reader gives what it found as it found it. `assembly.py` then applies the rules for labels and pixels to all alike.
"""
