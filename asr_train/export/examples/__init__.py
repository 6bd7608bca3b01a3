"""The programs that exports carry as transcribe.py, and the code that they share.

An export gets a copy of every module of ours that its program imports. So those may import only what the program's
docstring says to install.
"""
