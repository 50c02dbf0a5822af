import gc
import json
import threading
import weakref

from torch_otel.capture.system import doing, places


def test_the_place_is_the_innermost_line_outside_libraries():
    found = []
    json.dumps(object(), default=lambda _: found.append(places.of_caller()))
    assert (found[0].file, found[0].function) == (__file__, "<lambda>")


def test_a_job_that_is_itself_installed_gets_its_own_innermost_line():
    found, scope = [], {"places": places}
    code = "def train(found): found.append(places.of_caller())"
    exec(compile(code, "/env/site-packages/job/train.py", "exec"), scope)
    thread = threading.Thread(target=scope["train"], args=(found,))
    thread.start()
    thread.join()
    assert found == [("/env/site-packages/job/train.py", 1, "train")]


def test_a_sample_keeps_no_frame_alive_and_leaves_the_collector_as_it_was():
    arrived, sampled, held = threading.Event(), threading.Event(), []

    def work():
        tensor = threading.Event()
        held.append(weakref.ref(tensor))
        arrived.set()
        sampled.wait()

    thread = threading.Thread(target=work)
    thread.start()
    arrived.wait()
    assert doing.of_thread(thread.ident)[0].function == "work"
    assert gc.isenabled()
    gc.disable()
    try:
        doing.of_thread(thread.ident)
        sampled.set()
        thread.join()
        assert (gc.isenabled(), held[0]()) == (False, None)
    finally:
        gc.enable()


def test_a_sample_also_has_the_line_that_called_the_model():
    inside, sampled = threading.Event(), threading.Event()

    def forward():
        return [(inside.set(), sampled.wait()) for _ in range(1)]

    def evaluate():
        forward()

    (thread := threading.Thread(target=evaluate)).start()
    inside.wait()
    lines = doing.of_thread(thread.ident)
    sampled.set()
    thread.join()
    assert [line.function for line in lines[:2]] == ["forward", "evaluate"]
