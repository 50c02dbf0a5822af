import threading

from torch_otel.export import sending


class Hung(sending.Sender):
    thread_name = "hung"

    def __init__(self):
        super().__init__()
        self.answers = threading.Event()

    def send(self, batch):
        return self.answers.wait()

    def trim(self):
        pass


def test_the_exit_does_not_wait_again_for_what_uninstrument_gave_up_on(monkeypatch):
    monkeypatch.setattr(sending, "_senders", [])
    monkeypatch.setattr(sending, "_exit_deadline", None)
    monkeypatch.setattr(sending, "EXIT_WAIT_S", 0.01)
    sender = Hung()
    sender.put(["a span"])
    sending.begin_exit()
    assert not sending.drain(1)
    sending.cancel_exit()
    monkeypatch.setattr(sending, "EXIT_WAIT_S", 3600)
    exiting = threading.Thread(target=sender.shut_down, daemon=True)
    exiting.start()
    exiting.join(120)
    assert not exiting.is_alive()
    sender.answers.set()
