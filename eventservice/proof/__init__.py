"""Shows what the service promises on a throw-away system, for `esprove`.

system     the system under test: real service processes on a scratch folder
faults     what is done to it, and when
designs    the worker, in one safe design and three unsafe ones
tally      the count, from the events alone; it knows nothing of the other three
trial      one run, which puts these together for any System and any list of Faults
"""
