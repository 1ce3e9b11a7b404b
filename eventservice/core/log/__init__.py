"""A channel's events, each written once, in the order in which they became due. History is its tail."""
