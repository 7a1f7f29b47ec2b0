"""The native code that takes a team of threads through the steps of a plan.

A `StepTable` holds 64-bit words: the number of steps, a `StepRecord` for each, and the tables
that those point to. Each thread owns an even share of a step's items, so that from layer to layer
it tends to meet the rows that are in its cache, and takes from the others' shares when its own is
done. A step is over when its items are, so a thread that sleeps or comes late delays nobody.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import BYTE, INDEX, INT32, Index, Pointer, Value
from faltung.cpu.linkage import ABSOLUTE, BOX_WORDS, TURN_AT

Word = TypeVar("Word")


class StepRecord(NamedTuple, Generic[Word]):
    """One step. Fields that end in `_at` are positions in the table."""

    first_item: Word  # items are numbered through the whole table
    items: Word
    stages: Word
    stages_at: Word  # per stage: function, position of its arguments, number of its box
    boxes: Word
    axes_at: Word  # per axis: divisor of the item number, parts, position of [part][box][2] ranges
    runs: Word  # this many consecutive items share...
    run_boxes: Word  # ...this many consecutive boxes
    flag_at: Word  # a buffer and an offset in bytes, or zero
    ahead: Word  # a bit for each box that is the next one's
    planes: Word  # and for each whose channels come before its rows


class Job(IntEnum):
    """Positions in a team's shared words. What different threads write is 128 bytes apart."""

    TABLE = 0
    BUFFERS = 1
    THREADS = 2
    CANCELLED = 3
    ACQUIRE = 4  # PyThread_acquire_lock_timed
    RELEASE = 5  # PyThread_release_lock
    NAP_LOCK = 6  # held for ever, so that waiting for it is a portable sleep
    RESUME = 7  # the step at which the leader last went back to Python
    PARALLEL = 8  # GOMP_parallel
    THREAD_NUMBER = 9  # omp_get_thread_num
    BODY = 10  # `borrowed`
    GATE = 16  # run number << 32 | threads admitted << 16 | workers inside
    DONE = 32
    SEATS = 48


class Seat(IntEnum):
    """Positions in the words of one thread. The caller, who leads, has seat 0."""

    TICKET = 0  # the next unclaimed item of this thread's share
    JOB = 8
    NUMBER = 9
    MEMORY = 10
    ASLEEP = 11
    LOCK = 12
    WORDS = 16


# An idle worker spins for about 0.1 ms, which bridges the gap between back-to-back calls.
IDLE_SPINS = 4096
# A thread that waits for others for milliseconds is probably keeping them off its core.
WAITING_SPINS = 65536
# The leader returns to Python, where signals are handled, every 4 to 400 ms.
SLICE_TICKS = 1 << 22
_ADMITTED, _INSIDE = 0xFFFF0000, 0xFFFF


def _seat(job: Pointer, number: Index) -> Pointer:
    return job + Job.SEATS + number * int(Seat.WORDS)


def _acquire(k: Builder, job: Pointer, lock: Pointer, microseconds: int) -> None:
    function = (job + Job.ACQUIRE).load_pointer(INDEX)
    k.call(function, INT32, lock.load_pointer(INDEX), k.index(microseconds), k.constant(0, INT32))


def _wait(k: Builder, job: Pointer, until: Callable[[], Value]) -> None:
    spins = k.counter()
    with k.repeat() as stop_if:
        stop_if(until())
        k.pause()
        spins.set(spins.get() + 1)
        with k.when(spins.get() > WAITING_SPINS):
            _acquire(k, job, job + Job.NAP_LOCK, 50)


def _wake_followers(k: Builder, job: Pointer, me: Value) -> None:
    """Wake two more threads, each of which does the same."""
    with k.loop(2 * me + 1, k.minimum(2 * me + 3, job[Job.THREADS])) as number:
        seat = _seat(job, number)
        asleep = seat + Seat.ASLEEP
        with k.when(asleep.load_atomic().ne(0)), k.when(asleep.update_atomic("xchg", 0).ne(0)):
            release = (job + Job.RELEASE).load_pointer(INDEX)
            k.call_void(release, (seat + Seat.LOCK).load_pointer(INDEX))


def _run_item(
    k: Builder, job: Pointer, step: StepRecord[Value], item: Value, memory: Pointer
) -> None:
    table, buffers = ((job + at).load_pointer(INDEX) for at in (Job.TABLE, Job.BUFFERS))
    part, base = item % step.runs, item // step.runs * step.run_boxes
    start, stop = (base + step.run_boxes * (part + i) // step.runs for i in (0, 1))
    end = k.counter(stop)
    with k.when(step.flag_at.ne(0)):
        buffer = (buffers + table[step.flag_at] - ABSOLUTE).load_pointer(BYTE)
        flag = (buffer + table[step.flag_at + 1]).cast(INT32).load()
        end.set(k.where(flag.eq(0), start, stop))
    with k.loop(start, end.get()) as number:
        for offset, word in enumerate((part, number - start, stop - 1 - number)):
            memory[TURN_AT + offset] = word
        with k.loop(0, 4) as axis:
            divisor, parts, ranges_at = (table[step.axes_at + 3 * axis + i] for i in range(3))
            current, following = ((number + i) // divisor % parts for i in (0, 1))
            with k.loop(0, step.boxes) as box:
                row = k.where((step.ahead >> box & 1).eq(0), current, following)
                ranges = table + ranges_at + row * step.boxes * 2
                moved = (step.planes >> box & 1).ne(0) & axis.ne(0)
                place = k.where(moved, axis % 3 + 1, axis)
                (memory + (box + 1) * BOX_WORDS + 2 * place).store((ranges + 2 * box).load(2))
        with k.loop(0, step.stages) as position:
            stage = table + step.stages_at + 3 * position
            arguments, box_at = table + stage[1], memory + stage[2] * BOX_WORDS
            k.call(stage.load_pointer(INDEX), INDEX, arguments, box_at, buffers, memory)


@contextmanager
def _claims(k: Builder, job: Pointer, step: StepRecord[Value], me: Value) -> Iterator[Value]:
    """Run the block for each item of the step that this thread wins."""
    threads = job[Job.THREADS]
    with k.loop(me, me + threads) as turn:
        owner = turn % threads
        start, stop = ((step.items * (owner + i) + threads - 1) // threads for i in (0, 1))
        ticket = _seat(job, owner) + Seat.TICKET
        with k.repeat() as stop_if:
            seen = ticket.load_atomic()
            item = k.maximum(seen - step.first_item, start)
            stop_if((item >= stop) | (job + Job.CANCELLED).load_atomic().ne(0))
            with k.when(ticket.compare_exchange(seen, step.first_item + item + 1)):
                yield item


def _work(k: Builder, job: Pointer, me: Value, *, leading: bool) -> None:
    """Help with each step in turn. The leader returns 1 if its time slice ends first."""
    table = (job + Job.TABLE).load_pointer(INDEX)
    memory = (_seat(job, me) + Seat.MEMORY).load_pointer(INDEX)
    done, cancelled = job + Job.DONE, job + Job.CANCELLED
    callers_mode = k.float_mode()
    k.set_float_mode()
    began = k.clock()
    width = len(StepRecord._fields)
    with k.loop(job[Job.RESUME] if leading else 0, table[0]) as number:
        step = StepRecord(*(table[1 + number * width + i] for i in range(width)))
        finished = k.counter()
        with _claims(k, job, step, me) as item:
            _run_item(k, job, step, item, memory)
            finished.set(finished.get() + 1)
            if leading:
                with k.when(~(k.clock() - began).within(SLICE_TICKS)):
                    done.update_atomic("add", finished.get())
                    job[Job.RESUME] = number
                    k.set_float_mode(callers_mode)
                    k.leave(1)
        done.update_atomic("add", finished.get())
        end = step.first_item + step.items
        _wait(k, job, lambda: (done.load_atomic() >= end) | cancelled.load_atomic().ne(0))
    k.set_float_mode(callers_mode)


def _start(k: Builder) -> Value:
    """Set a job up from the parameters `(job, table, buffers, threads)`; return the last."""
    job, table, buffers = k.parameters[:3]
    threads = k.parameters[3].address()
    (job + Job.TABLE).store_pointer(table)
    (job + Job.BUFFERS).store_pointer(buffers)
    job[Job.THREADS] = threads
    job[Job.CANCELLED] = job[Job.RESUME] = job[Job.DONE] = 0
    with k.loop(0, threads) as number:
        _seat(job, number)[Seat.TICKET] = 0
    return threads


def borrow(k: Builder) -> None:
    """`borrow(job, table, buffers, threads)`: run to the end on the threads of OpenMP."""
    job, threads = k.parameters[0], _start(k)
    parallel, body = ((job + at).load_pointer(INDEX) for at in (Job.PARALLEL, Job.BODY))
    k.call_void(parallel, body, job, threads.to(INT32), k.constant(0, INT32))


def borrowed(k: Builder) -> None:
    """`borrowed(job)`: the part of one OpenMP thread."""
    job = k.parameters[0]
    me = k.call((job + Job.THREAD_NUMBER).load_pointer(INDEX), INT32).to(INDEX)
    _work(k, job, me, leading=False)


def lead(k: Builder) -> None:
    """`lead(job, table, buffers, threads)`: start a run, or resume it if `threads` is zero.

    Returns 0 once the run is over, or cancelled, and no worker is left in it.
    """
    job = k.parameters[0]
    gate = job + Job.GATE
    with k.when(k.parameters[3].address().ne(0)):
        gate.update_atomic("add", (_start(k) << 16) + (1 << 32))
        _wake_followers(k, job, k.index(0))
    with k.when(job[Job.CANCELLED].eq(0)):
        _work(k, job, k.index(0), leading=True)
    gate.update_atomic("and", ~_ADMITTED)
    _wait(k, job, lambda: (gate.load_atomic() & _INSIDE).eq(0))


def follow(k: Builder) -> None:
    """`follow(seat)`: the life of a worker, which joins each run that admits it and never ends."""
    seat = k.parameters[0]
    job, me = (seat + Seat.JOB).load_pointer(INDEX), seat[Seat.NUMBER]
    gate, asleep = job + Job.GATE, seat + Seat.ASLEEP
    last_run, spins = k.counter(), k.counter()

    def admits(state: Value) -> Value:
        return (state >> 32).ne(last_run.get()) & (me < ((state & _ADMITTED) >> 16))

    with k.repeat():
        state = gate.load_atomic()
        with k.when(admits(state)), k.when(gate.compare_exchange(state, state + 1)):
            _wake_followers(k, job, me)
            _work(k, job, me, leading=False)
            gate.update_atomic("add", -1)
            last_run.set(state >> 32)
            spins.set(k.index(0))
        k.pause()
        spins.set(spins.get() + 1)
        with k.when(spins.get() > IDLE_SPINS):
            asleep.update_atomic("xchg", 1)
            # A run may have begun meanwhile. If someone else clears the flag, they open the lock.
            missed = admits(gate.load_atomic())
            for has_missed in k.cases(missed):
                if has_missed:
                    with k.when(asleep.update_atomic("xchg", 0).eq(0)):
                        _acquire(k, job, seat + Seat.LOCK, -1)
                else:
                    _acquire(k, job, seat + Seat.LOCK, -1)
            spins.set(k.index(0))
