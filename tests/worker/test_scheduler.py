from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from hopmix.models.ganhopper.padding import network_shape
from hopmix.worker.protocol import Hops, pixels
from hopmix.worker.scheduler import MAX_JUMPS, Chain, Scheduler

ONE = 128 * 128


def chain(hops=4, size=(128, 128), target=1, hop=0, alone=False):
    task = Hops(model="m", digest="", size=size, target=target, hops=hops)
    return Chain("id", task, {}, SimpleNamespace(concurrency=lambda _: 2), alone, hop)


def scheduler_of(batch_pixels, *chains):
    scheduler = Scheduler(batch_pixels)
    for each in chains:
        scheduler.admit(each)
    return scheduler


def step(scheduler):
    return advance(scheduler, scheduler.next_batch())


def advance(scheduler, batch):
    for each in batch:
        each.hop += 1
        if each.hop == each.task.hops:
            scheduler.retire(each)
    return batch


def test_chains_on_any_hop_share_a_pass_if_generator_and_shape_agree():
    together = [chain(hop=2), chain(size=(120, 128), hop=1)]
    apart = [chain(target=0, hop=1), chain(size=(128, 160), hop=1)]
    assert step(scheduler_of(8 * ONE, together[0], *apart, together[1])) == together


def test_a_first_hop_goes_before_long_chains():
    scheduler = scheduler_of(ONE, *(chain(32, hop=1) for _ in range(20)))
    assert scheduler.has_capacity()
    scheduler.admit(short := chain(1))
    assert not scheduler.has_capacity()
    assert step(scheduler) == [short]


def test_a_flood_of_first_hops_starves_nobody():
    scheduler = scheduler_of(ONE, old := chain(4, hop=1))
    for _ in range(3 * (MAX_JUMPS + 2)):
        if scheduler.has_capacity():
            scheduler.admit(chain(1))
        step(scheduler)
    assert old.hop == 4


def test_a_retried_chain_takes_its_turns_but_shares_no_pass():
    scheduler = scheduler_of(8 * ONE, a := chain(2), suspect := chain(2, alone=True), b := chain(2))
    assert [step(scheduler) for _ in range(4)] == [[a, b], [suspect], [a, b], [suspect]]


sizes = st.sampled_from([(128, 128), (128, 156), (600, 400)])
chains = st.builds(chain, st.integers(1, 6), sizes, st.integers(0, 1), alone=st.booleans())


@given(st.lists(chains), st.integers(1, 9), st.integers(1, 4))
def test_every_chain_ends_in_bounded_batches_of_one_group(chains, room, concurrency):
    def most(each):
        return concurrency if each.task.size[0] == 128 and not each.alone else 1

    def launch(batch, concurrent):
        assert len({each.task.group for each in batch}) == 1
        assert len(batch) == 1 or sum(pixels(each.task) for each in batch) <= room * ONE
        assert not any(each in other for other in under_way for each in batch)
        assert concurrent or not under_way
        under_way.append(batch)
        assert all(len(under_way) <= most(other[0]) for other in under_way)

        def finish():
            assert under_way.pop(0) is batch
            advance(scheduler, batch)

        return finish

    for each in chains:
        each.step.concurrency = lambda shape: concurrency if shape[0] == 128 else 1
    scheduler, queue, under_way = Scheduler(room * ONE), list(chains), []
    while queue or scheduler.chains:
        while queue and scheduler.has_capacity():
            scheduler.admit(queue.pop())
        scheduler.turn(launch)
    assert all(each.hop == each.task.hops for each in chains)


def test_the_next_pass_begins_before_the_last_is_read_but_a_lone_chain_needs_no_thread():
    def launch(batch, concurrent):
        events.append(("begin", *batch, concurrent))
        return lambda: (events.append(("read", *batch)), advance(scheduler, batch))

    scheduler, events = Scheduler(ONE), []
    scheduler.admit(a := chain(1))
    scheduler.admit(b := chain(2))
    while scheduler.chains:
        scheduler.turn(launch)
    assert events == [
        *(("begin", a, True), ("begin", b, True), ("read", a), ("read", b)),
        *(("begin", b, False), ("read", b)),
    ]


@given(st.integers(32, 60000))
def test_a_network_shape_is_a_little_larger_and_divisible(side):
    rung, _ = network_shape((side, 32))
    assert rung == side if side % 16 == 0 else rung % 32 == 0
    assert side <= rung < side + max(32, side / 8)
