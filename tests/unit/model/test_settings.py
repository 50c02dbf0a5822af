import inspect

import pytest

import torch_otel
from torch_otel import environment_variables
from torch_otel.model import settings


def test_each_setting_is_a_variable_and_a_keyword():
    fields = list(settings.Settings._fields)
    assert list(inspect.signature(torch_otel.instrument).parameters) == fields
    variables = {name for name in dir(environment_variables) if name.startswith("OTEL_")}
    assert variables == {settings.PREFIX + field.upper() for field in fields}


def test_case_and_spaces_do_not_matter_and_keywords_win(monkeypatch):
    for name, value in {"TAP": " Dispatcher ", "TRACE_EVERY": " 7\n", "TRACE_FIRST": "3"}.items():
        monkeypatch.setenv(settings.PREFIX + name, value)
    loaded = settings.load({"trace_first": 0})
    assert (loaded.tap, loaded.trace_every, loaded.trace_first) == ("dispatcher", 7, 0)


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf"])
def test_a_bad_variable_warns_once_and_gives_the_default(monkeypatch, caplog, value):
    monkeypatch.setenv("OTEL_PYTHON_TORCH_STALL_TIMEOUT", value)
    assert settings.load().stall_timeout == settings.load().stall_timeout == 60
    (warning,) = caplog.messages
    assert "OTEL_PYTHON_TORCH_STALL_TIMEOUT" in warning
    assert "60" in warning


@pytest.mark.parametrize(
    "keywords", [{"trace_ranks": 0}, {"trace_first": True}, {"tap": "x"}, {"typo": 1}]
)
def test_a_bad_keyword_raises(keywords):
    with pytest.raises((TypeError, ValueError), match=next(iter(keywords))):
        settings.load(keywords)
