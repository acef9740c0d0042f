"""Interned objects are shared while they live, and die without running Python code."""

import sys
import weakref

from actkit.ir import types
from actkit.ir.node import input_node
from actkit.ir.program import Program
from actkit.support.caches import InternTable


class Link:
    def __init__(self, before=None):
        self.before = before


def test_a_dead_chain_is_freed_whole_when_the_next_object_is_made():
    table, link = InternTable(Link), None
    references = [weakref.ref(link := table.get(link, link)) for _ in range(100)]
    assert table.get(link.before, "unused") is link
    del link
    first = table.get(None, "anew")
    assert first is references[0]()  # the keys of the dead still hold it
    del first
    table.get("another")
    assert not any(each() for each in references)
    assert table.get(None, "anew").before == "anew"


def test_a_graph_dies_without_running_code_in_which_ctrl_c_would_be_lost():
    program, events = Program.of([input_node(77, types.float32) * 0.123 + 4]), []
    reference, before = weakref.ref(program), sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append(event))
    del program
    sys.setprofile(before)
    assert reference() is None and "call" not in events
