"""What any program needs: text, tables, child processes, imports, and the first bytes of files."""
