"""Everything that reaches into omniORB, or changes it or the interpreter for the whole process.

docs/internals/orb.md lists each intrusion and what it buys. Importing a module of this package changes
nothing. The offsets are those of omniORB 4.3.3 on 64-bit Linux, and check.py tries them at each start.
"""
