"""Every secret here is made up, and has SECRET in it."""

import re
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_otel.model import names, settings
from torch_otel.model.limits import MOST_TEXT
from torch_otel.model.records import Failure, Place
from torch_otel.process.text import scrubbing
from torch_otel.process.text.scrubbing import outgoing

LONG = "SECRET0123456789abcdefghijklmnopqrstuv"


@pytest.fixture(autouse=True)
def mode(monkeypatch):
    def choose(chosen):
        monkeypatch.setattr(settings, "export_text", chosen)

    choose("scrubbed")
    return choose


@pytest.mark.parametrize(
    ("message", "left"),
    [
        ("403 for https://al:SECRET@host/7.tar now", "403 for https://***@host/7.tar now"),
        ("git+https://SECRET@host/a.git", "git+https://***@host/a.git"),
        ("postgres://al:SE/CR@ET@db:5432/runs", "postgres://***@db:5432/runs"),
        ("redis://:SECRET@cache:6379/0", "redis://***@cache:6379/0"),
        ("no route to s3://al:SECRET", "no route to s3://***"),
        ("dial root:SECRET@tcp(db)/x", "dial root:***@tcp(db)/x"),
        (
            "url: /a?part=3&X-Amz-Signature=SECRET (gone)",
            "url: /a?part=3&X-Amz-Signature=*** (gone)",
        ),
        ("https://h/a?sv=2024&sig=SE%2FCRET", "https://h/a?sv=2024&sig=***"),
        (f"https://h/a?anything={LONG}", "https://h/a?anything=***"),
        ("https://h/cb#access_token=SECRET", "https://h/cb#access_token=***"),
        ("Authorization: AWS4 id=SECRET, v=SECRET\nHost: h", "Authorization: ***\nHost: h"),
        ("Cookie: a=SECRET; b=SECRET", "Cookie: ***"),
        ("{'X-Api-Key': 'SECRET', 'Accept': '*/*'}", "{'X-Api-Key': '***', 'Accept': '*/*'}"),
        ("[('authorization', 'Basic SECRET')]", "[('authorization', '***')]"),
        ("sent Bearer SECRET123 in vain", "sent Bearer *** in vain"),
        ("login(user=al, password=SECRET) failed", "login(user=al, password=***) failed"),
        ("Login(password='a SECRET \\' b', port=2)", "Login(password='***', port=2)"),
        ("AWS_SECRET_ACCESS_KEY=SE/CR+ET= was refused", "AWS_SECRET_ACCESS_KEY=*** was refused"),
        ("Server=db;Pwd=SECRET", "Server=db;Pwd=***"),
        ('{"client_secret": "SECRET", "file": 3}', '{"client_secret": "***", "file": 3}'),
        ('"{\\"apiKey\\":\\"SECRET\\"}"', '"{\\"apiKey\\":\\"***\\"}"'),
        ("{'password': b'SECRET'}", "{'password': b'***'}"),
        ("auth=('al', 'SECRET')", "auth=(***)"),
        ("invalid token: SECRET.", "invalid token: ***."),
        ("<SessionToken>SECRET</SessionToken>", "<SessionToken>***</SessionToken>"),
        ("ran fetch --token SECRET --part 3", "ran fetch --token *** --part 3"),
        ("['fetch', '--password', 'SECRET']", "['fetch', '--password', '***']"),
        (
            "-----BEGIN RSA PRIVATE KEY-----\nSECRET\n-----END",
            "-----BEGIN RSA PRIVATE KEY-----***-----END",
        ),
        *(
            (f"{shape}{LONG} is revoked", "*** is revoked")
            for shape in ("hf_", "ghp_", "github_pat_", "sk-", "glpat-", "xoxb-", "AIza", "ya29.")
        ),
        *(
            (f"{name}=SECRET", f"{name}=***")
            for name in ("passwords", "OPENAI_KEY", "API_KEY_PROD", "HF_TOKEN_WRITE", "dbPass")
        ),
        ("session_id=SECRET", "session_id=***"),
        ("['wandb', 'login', 'SECRET0123']", "['wandb', 'login', '***']"),
        ("bad API key: SECRET", "bad API key: ***"),
        ("password: swordfish was refused", "password: *** was refused"),
        ("password=a&b)c'SECRET,file=3", "password=***,file=3"),
        ("api_keys=['SECRET', {'a': ')'}, 'SECRET'] for 3", "api_keys=[***] for 3"),
        ("auth=HTTPBasicAuth('al', 'SECRET'), file=3", "auth=HTTPBasicAuth(***), file=3"),
        ("api_key: str = r'SECRET'", "api_key: str = r'***'"),
        ('{"password":\n  "SECRET"}', '{"password":\n  "***"}'),
        ("[['x-api-key', 'SECRET']]", "[['x-api-key', '***']]"),
        ("Authorization: Bearer SECRET; file 3 is bad", "Authorization: ***; file 3 is bad"),
        ("https:\\/\\/al:SECRET@host", "https:\\/\\/***@host"),
        (
            "to https%3A%2F%2Fal%3ASECRET%40h%3Ftoken%3DSECRET",
            "to https%3A%2F%2F***%40h%3Ftoken%3D***",
        ),
        ("['curl', '-u', 'al:SECRET']", "['curl', '-u', 'al:***']"),
        (f"b'denied\\nhf_{LONG}'", "b'denied\\n***'"),
        ("AKIA" + "SECRET0123456789", "***"),
        (f"eyJ{LONG}.{LONG}.{LONG}", "***"),
    ],
)
def test_a_credential_goes_and_the_rest_stays(message, left):
    assert outgoing(message, "message") == left


@pytest.mark.parametrize(
    "message",
    [
        "file 3 is corrupt",
        "KeyError: 'password'",
        "Missing key(s) in state_dict: 'layers.0.key.weight', 'token', 'secret'",
        "pad_token_id=0, max_tokens=512, eos_token='</s>', tokenizer=gpt2, key=layer.3, token=None",
        "hf_hub_download failed for hf://datasets/a/b@main and https://host:8080/a@b?page=2",
        "Timed out waiting 4000ms for recv from [127.0.0.1]:2222 at tcp://127.0.0.1:29500",
        "Basic authentication failed; no Bearer token was given",
        "expected signature: (Tensor a), image:1.2@sha256:0a1b, commit " + "0a1b" * 10,
        "Error in backward pass: CUDA out of memory",
        "Failed to load credentials: file 3 is corrupt",
        "eot_token=128009, loss_per_token=nan, unknown token: <image>, invalid token: 50257",
        "secret_name=train and HF_TOKEN_PATH=/run/a, for ['token', 'secret', 'weight']",
        "no /runs/hf_llama3Instruct/a.pt or /data/sk-learn-features-train-v2/3.pt",
        'File "data.csv", line 3 is corrupt:\n  expected 4 columns',
        "CUDA out of memory. Tried to allocate 2.00 GiB",
    ],
)
def test_an_ordinary_message_is_untouched(message):
    assert outgoing(message, "message") == message


@given(st.text(max_size=30), st.text(max_size=30))
def test_no_surrounding_text_hides_a_password(before, after):
    assert "SECRET" not in outgoing(f"{before} https://al:SECRET@host/ {after}", "message")


@pytest.mark.parametrize("length", [MOST_TEXT, 4 * MOST_TEXT])
def test_a_limit_on_length_leaves_no_half_of_a_secret(length):
    for before in range(length - 25, length):
        error = ValueError("x " * (before // 2) + "y" * (before % 2) + " al:SECRET@host and more")
        assert "SEC" not in outgoing(Failure.of(error).message, "message")


SOURCE = '''\
upload(key="SECRET", parts=3)  # was 'SECRET', or token=SECRET; it's slow
call(b'SECRET', f"{x['SECRET']}SECRET{y}", r"\\"SECRET")
run("""SECRET
SECRET
SECRET""", quickly)
text = "SECRET\\
SECRET"
next_token = model(x)
broken("SECRET
after(SECRET)
'''


def test_no_string_literal_of_a_source_line_leaves(tmp_path):
    (path := tmp_path / "train.py").write_text(SOURCE)
    assert [outgoing(Place(str(path), line, "")) for line in range(1, 12)] == [
        """upload(key="***", parts=3)  # was "***", or token=***; it's slow""",
        'call("***", "***", "***")',
        'run("***"',
        '"***"',
        '"***", quickly)',
        'text = "***"',
        '"***"',
        "next_token = model(x)",
        "",  # from here on, we can't tell what is a string
        "",
        "",
    ]


def fail(password):
    raise OSError("file 3 is corrupt")


def raised():
    try:
        try:
            fail("SECRET")
        except OSError as error:
            raise ValueError("gave up on https://al:" + "SECRET@host") from error
    except ValueError as error:
        return error


def test_a_traceback_has_its_causes_and_none_of_their_secrets():
    text = scrubbing.traceback(Failure.of(raised()))
    assert re.search(r'fail\("\*\*\*"\).*OSError: file 3 is corrupt.*raise ValueError', text, re.S)
    assert "SECRET" not in text


def test_a_traceback_inside_a_message_loses_its_literals_too():
    text = outgoing(
        "Caught in a worker.\n" + "".join(traceback.format_exception(raised())), "message"
    )
    assert "SECRET" not in text
    for kept in ('fail("***")', "OSError: file 3 is corrupt", "gave up on https://***@host"):
        assert kept in text


def test_a_message_cannot_have_a_file_read_out(tmp_path):
    (path := tmp_path / "private.py").write_text("salary = 12345\n")
    assert "12345" not in outgoing(f'  File "{path}", line 1, in f\n    guess\n', "message")


@pytest.mark.parametrize(
    ("guard", "left"),
    [
        ("L['mode'] == 'SECRET'", """L['mode'] == "***\""""),
        ("headers['a SECRET'] == 1", 'headers["***"] == 1'),
        ("x == ['SECRET'] or x == \"a['k']SECRET\"", 'x == ["***"] or x == "***"'),
        ("mode == 'cut short SECRET", 'mode == "***"'),
        ("tensor 'x' size mismatch at index 0", "tensor 'x' size mismatch at index 0"),
    ],
)
def test_a_guard_keeps_its_names_and_loses_its_values(guard, left):
    assert outgoing(guard, "guard") == left


def test_any_attribute_is_scrubbed_by_its_value_or_its_name():
    given = {
        "a.url": ["s3://al:SECRET@b"],
        "a.api_key": "SECRET",
        names.THREAD_NAME: "token=SECRET",
    }
    kept = {"a.tokens": 5, names.STEP_OUTLINE: f"eyJ{LONG}.{LONG}"}
    assert scrubbing.attributes(given | kept) == {
        "a.url": ["s3://***@b"],
        "a.api_key": "***",
        names.THREAD_NAME: "token=***",
        **kept,
    }


def test_none_leaves_only_torchs_own_words_and_no_source(mode):
    mode("none")
    assert outgoing("reading /data/alice: Timed out waiting 4000ms", "message") == "Timed out"
    assert outgoing("L['x'] == 3", "guard") == outgoing("file 3 is corrupt", "message") == ""
    assert outgoing("loader token=SECRET") == "loader token=***"
    assert not re.search("corrupt|raise |SECRET", scrubbing.traceback(Failure.of(raised())))


def test_all_leaves_everything(mode):
    mode("all")
    assert 'fail("SECRET")' in scrubbing.traceback(Failure.of(raised()))
    assert scrubbing.attributes({"password": "al:SECRET@b"}) == {"password": "al:SECRET@b"}
