"""A stretch of a transformer block as one autograd node, with one program for each pass.

`graph` says what the stretch computes and keeps. `forward` and `backward` list the `steps` of its programs, once for
each set of shapes, and `node` runs them.
"""
