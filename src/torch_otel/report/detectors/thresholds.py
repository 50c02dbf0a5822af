"""Every number that decides whether something is a finding, and why it has that value."""

from __future__ import annotations

from torch_otel.model import limits

# When a rank is late in one step

LATE_S = 0.005
"""A shorter delay is within what a busy host's scheduler adds to any rank."""
LATE_SHARE = 0.04
"""A smaller share of the step is within the spread between healthy ranks."""
WAITED_SHARE = 1 / 3
"""Peers must wait this much of the delay: overlap hides some of it, but a delay that nobody waits for is free."""

# When it is a straggler. stragglers/spells.py has the method.
FALSE_ALARMS = 0.01
"""The share of healthy runs in which chance may pass for a spell, whatever their length and ranks."""
RECURRING = 3
"""Something that happens in fewer steps than this is an accident, or warm-up that came late."""
LASTING = 4
"""A spell that has passed matters with this many times the evidence, or this fraction of the run."""
COSTLY_S = 60.0
"""A spell that loses this much counts even where other ranks have had ones like it."""
STARK = 12
"""So does one whose steps lose this many times the least delay, which about doubles them."""
EXPLAINED_SHARE = 2 / 3
"""Waiting for a core explains a delay if it makes up this much. More work on a busy host makes up less."""
THROUGHOUT_SHARE = 0.8
"""A rank that is late in this share of the steps is late throughout."""

# When there is little to go by
UNMEASURED_SHARE = 0.25
"""A straggler could hide in this share of the steps, so with that many unmeasured there is no all-clear."""
WARM_UP_STEPS = limits.WARM_UP_STEPS
"""DDP settles its buckets in this many steps, which on some backends go unmeasured."""
THROTTLED_SHARE = 0.05
"""Any GPU meets its power cap for a moment, which explains nothing."""

# When a call whose connection broke had been stuck

TIMEOUT_SHARE = 0.5
"""The first timeout breaks the others' calls, and those that had waited this much of it were stuck too."""
INTERRUPTED_WAIT_S = 3.0
"""Ctrl-C breaks healthy calls too, but nobody loses patience with a job in less time than this."""
INTERRUPTED_WAIT_STEPS = 5
"""Where steps are long, a healthy call may last a whole step, but not five."""

BUSY_SHARE = 0.3
"""A rank that wants a core for this much of the time is working. One that polls between sleeps wants far less."""

# When the whole job is slow

BOTTLENECK_SHARE = 0.1
"""Every job could be a little quicker, so only a fix that would win this much is worth a change."""
EXPOSED_SHARE = 2 * BOTTLENECK_SHARE
"""No job hides all of its communication. The usual remedies halve it, and that half must be worth it."""
NOTICEABLE_RUN_S = 1.0
"""A loss of less than `LATE_S` a step must add up to this, or a toy job's overheads would be listed."""
LEAST_STEPS = RECURRING + 1
"""In fewer steps, nothing can be told from warm-up."""
PLACE_SHARE = 0.25
"""A line is named only if it holds this much of the loss. Otherwise the loss is spread over many."""
HOST_PACED_SHARE = 2 / 3
"""A pass that reads a value back looks idle too, so the host must set the pace of more than one pass."""
MANY_READS = 8
"""Any loop reads a few values back in a step: its loss, a norm, a count."""
LONG_SET_UP_S = 15.0
"""Building a model or opening a dataset takes less, however short the job is."""
FEW_STEPS = 8
"""Fewer steps, or readings of memory, can't show a trend or that the slowest rank changes."""
LEAK_BYTES = 128 << 20
"""Caches and allocators grow by less than this in a healthy run."""
LEAK_STEADINESS = 1 / 3
"""Every quarter of the readings must grow at this share of the mean rate, or it is a jump."""
LEAK_KILLS_WITHIN_S = 3600
"""Other processes and a scheduler's own limit are unseen, so growth this near the limit explains a kill."""
LEAK_HORIZON_S = 48 * 3600
"""Few jobs run for longer without a restart, so slower growth never reaches the limit."""
GAIN_ACCURACY = 0.05
"""Two predicted gains that are closer than this can't be told apart."""
HIDDEN_SHARE = 0.5
"""A straggler whose fix would win less than this much of its delay is hiding behind something slower."""
LOPSIDED_PLAN = 1.2
"""The planner's estimates are rough, so a rank must be planned this much above the mean to be its doing."""

# When two runs differ

LONGEST_WARM_UP = 10
"""A job that still compiles after this many steps is recompiling, and that counts."""
COMPARED_STEPS = 6
"""With fewer steps after warm-up, their spread says nothing of the error."""
STRETCHES = 8
"""A run is cut into this many. More would be too short to be independent, and fewer widen the interval."""
LONG_STEP = 1.5
"""A step this many times the usual one holds a pause."""
BETWEEN_RUNS = 0.02
"""Identical runs differ by about this much in ways that nothing within one run shows."""
PART_OF_CHANGE = 0.2
"""A phase that explains less of the change than this has too few samples to name a line."""

# When stragglers make one finding

ALIKE_SHARE = 0.75
"""Fewer than four do only if each has this share of the worst's delay and late steps."""
