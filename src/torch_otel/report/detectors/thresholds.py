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

# When it is late steadily

ON_TIME_PENALTY = 1.5
"""A late step scores 1 and a timely one loses this, so a rank that is late half the time never adds up."""
CONVINCING_SCORE = 6
"""Noise seldom puts the same rank behind six times running."""
GLARING_SHARE = 0.2
"""A delay of this share of every step is too large for noise, so fewer steps will do."""
GLARING_S = 0.02
"""In very short steps, a busy host can hold a rank up by a large share three times running."""
GLARING_SCORE = 3
"""Even a glaring delay needs three steps, since one or two can be warm-up."""
GLARING_RUN_SHARE = 0.6
"""Those few steps must be most of the run, so that only very short runs are judged on so little."""
LASTING_RUN_SHARE = 0.25
"""A spell that has ended still matters if it took this share of the run."""
LASTING_STEPS = 50
"""A spell of this many steps matters however long the run is."""

CHANCE = 0.001
"""Where a rank is often early too, its late spell must be less likely than this to be luck."""

# When it pauses every so often

PAUSE_S = 0.02
"""A pause is judged on a single step, so it must be four times what counts as late."""
PAUSE_SHARE = 0.25
"""A pause must also be this share of its step, so that long steps' jitter isn't one."""
LEAST_PAUSES = 4
"""Fewer pauses are accidents, and no pattern."""
PAUSES_RUN_SHARE = 0.08
"""Pauses that cost less of the run than this are what a shared host gives healthy ranks."""
PAUSES_OVER_PEERS = 4
"""It must lose this many times what a typical peer does, or pausing is the whole job's habit."""

# When there is little to go by

THROUGHOUT_SHARE = 0.8
"""A rank that is late in this share of the steps is late throughout, and needs no single cause."""
FEW_STEPS = 20
"""Fewer late steps than this can be a busy host, unless one phase explains them."""
EXPLAINED_SHARE = 0.5
"""One phase explains a delay if it holds this much of it, since noise falls on all phases."""
LEAST_STEPS_FOR_ALL_CLEAR = GLARING_SCORE + 1
"""With fewer steps, the first being warm-up, no straggler could have been found."""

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

# When the whole job is slow

BOTTLENECK_SHARE = 0.1
"""Every job could be a little quicker, so only a fix that would win this much is worth a change."""
EXPOSED_SHARE = 2 * BOTTLENECK_SHARE
"""No job hides all of its communication. The usual remedies halve it, and that half must be worth it."""
NOTICEABLE_RUN_S = 1.0
"""A loss of less than `LATE_S` a step must add up to this, or a toy job's overheads would be listed."""
LEAST_STEPS = 4
"""In fewer steps after the first, nothing can be told from warm-up."""
RECURRING = 3
"""Something that happens in fewer steps than this is an accident, or warm-up that came late."""
PLACE_SHARE = 0.25
"""A line is named only if it holds this much of the loss. Otherwise the loss is spread over many."""
HOST_PACED_SHARE = 2 / 3
"""A pass that reads a value back looks idle too, so the host must set the pace of more than one pass."""
CONTENDED_SHARE = 0.1
"""Spare threads are harmless unless the training thread waits this share of the run for a core."""
SLOWDOWN_STEPS = 8
"""The run's start and its end are each judged on at least this many steps."""
LEAK_BYTES = 128 << 20
"""Caches and allocators grow by less than this in a healthy run."""
LEAK_READINGS = 8
"""Fewer readings can't show that growth is steady."""
LEAK_STEADINESS = 1 / 3
"""Every quarter of the readings must grow at this share of the mean rate, or it is a jump."""
LEAK_KILLS_WITHIN_S = 3600
"""Other processes and a scheduler's own limit are unseen, so growth this near the limit explains a kill."""
LEAK_HORIZON_S = 48 * 3600
"""Few jobs run for longer without a restart, so slower growth never reaches the limit."""
GAIN_ACCURACY = 0.05
"""Two predicted gains that are closer than this can't be told apart."""
FEW_STAGE_STEPS = 3
"""With fewer steps, one slow step would pass for a heavy stage."""
FEW_VARIED_STEPS = 8
"""With fewer steps, a rank that happens to be slowest can't be told from one that always is."""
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

# How much is listed

FEW_STRAGGLERS = 3
"""More stragglers than this with one cause make one finding, whatever their delays."""
ALIKE_SHARE = 0.75
"""Fewer make one finding only if each has this share of the worst's delay, and of its late steps."""
OUTLIER_SHARE = 0.1
"""A rank whose own time is this share of a step above its peers' gets a row, straggler or not."""
MOST_PEERS = 16
"""This many peers show where a healthy rank spends its time."""
MOST_MISMATCHES = 4
"""One mistake puts many groups out of step, so more than this are merged by what differs."""
MOST_STACKS = 4
"""Stacks are long, and ranks that are stuck together mostly have the same one."""
MOST_TABLES = 3
"""A few tables make most of a rank's load, and the plan's own table lists the rest."""
MOST_EVIDENCE = 8
"""A finding should fit on a screen, so it lists no more waits or sides than this."""
