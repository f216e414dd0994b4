"""When a connection that was idle may be used again.

A command that was sent on a dead connection can't be sent again, since nobody can tell whether it ran.
"""

CHECK_AFTER = 0.01
"""After so many seconds, look whether the server has closed it."""
REPLACE_AFTER = 15.0
"""After so many, open another. A NAT drops one without a word, and a paused machine may miss the word."""
