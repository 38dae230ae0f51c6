"""`Dataset.save`: a data set cut into parts, which any process can write, and a later run need not write again."""
