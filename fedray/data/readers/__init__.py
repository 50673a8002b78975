"""Each file here reads one format of data into the same splits."""
