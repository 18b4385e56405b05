"""`dagwatch export` and `import`, and the stored format that joins them.

format.py         the lines
writer.py         which lines an export writes when
partial_file.py   FILE.partial, and how an export goes on with it
reader.py         how an import checks the lines
"""
