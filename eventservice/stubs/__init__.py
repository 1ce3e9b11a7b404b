"""Stubs that `make stubs` generates from idl/.

Importing this package also makes the OMG modules importable (`import CosEventComm`): the ORB's wheel
ships them in a folder that is not on the path.
"""

from eventservice.orb.process import add_omg_stubs_to_path

add_omg_stubs_to_path()
