"""What a pipelined plan means: how a graph is cut into stages, and how their schedule runs.

chain       the graph as a row of units, between which it may be cut
stages      the graph of one stage, with the ops that send and receive
placement   each rank's devices, and the links between ranks
course      the schedule in time, and each rank's memory
replay      the verifier of a pipelined plan
"""
