"""Every shortcut. Each gives the results of the plain code that it stands in for, and can be left out.

A shortcut is built by a function of a :class:`~sb3_mrm.dqn.fast.guard.Guard` and the thing to speed up. The
function asks the guard about all that the shortcut would bypass, and returns None unless it is stock.
"""

from sb3_mrm.dqn.fast.acting import Acting  # noqa: F401
from sb3_mrm.dqn.fast.collecting import Collecting  # noqa: F401
from sb3_mrm.dqn.fast.sequences import SequenceTraining  # noqa: F401
from sb3_mrm.dqn.fast.training import TransitionTraining, copy_to_target  # noqa: F401
