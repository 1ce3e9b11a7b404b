"""The rules of the service, with no ORB, database or threads. The store and the clock are passed in.

Every method here expects the service's lock to be held, unless its docstring says otherwise. State
changes only after the commit that records it has been written, so a failed write needs no undoing.

- A method that moves events builds a `Commit`, and its caller waits for the group commit to write it.
  Until then the events that it ends are in flight, and room is reserved for those that it adds.
- A method that changes a record (a channel, proxy, filter or session) calls `Runtime.write`, which returns
  once the record is stored. Its caller must have the writer's turn, and `write` asserts that.
"""
