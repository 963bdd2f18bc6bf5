"""Where images come from: a folder, a glob, list files, rows or another dataset."""
