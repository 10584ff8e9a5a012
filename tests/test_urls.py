import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssltk.urls import cleaned, had_secret, shareable


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://me:hunter2@host:80/a.tar", "http://***@host:80/a.tar"),
        ("https://token@host/a.tar", "https://***@host/a.tar"),
        ("s3://key:se/cr+et@bucket/a.tar", "s3://***@bucket/a.tar"),
        ("https://host/a.tar?X-Amz-Date=1&X-Amz-Signature=a%2Fb", "https://host/a.tar?***"),
        ("https://host/get?id=3&token=x#train", "https://host/get?id=3&***#train"),
        ("https://host/a.tar?abcdef", "https://host/a.tar?***"),
        ("https://host/a.tar#access_token=x", "https://host/a.tar#***"),
        ("no URL('http://a:b@c/d?sig=1'), nor http://e/f?key=2.", "no URL('http://***@c/d?***'), nor http://e/f?***."),
        ("['http://h/a?sig=1','http://u:p@h/b?sig=2']", "['http://h/a?***','http://***@h/b?***']"),
    ],
)
def test_secrets_are_replaced(text, expected):
    assert cleaned(text) == cleaned(expected) == expected
    assert had_secret(expected)


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8080/a@2x.tar",
        "hf://datasets/me/set@main/data",
        "s3://bucket/train-?.tar",
        "https://host/{0..9}.tar?download=true",
        "http://[::1]:80/a.tar",
        "is it at http://host/a? Ask me@host",
    ],
)
def test_other_urls_stay_as_they_are(text):
    assert (cleaned(text), had_secret(text)) == (text, False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://host:80/s/token/{0..9}.tar: 9 images", "https://host:80/***/{0..9}.tar: 9 images"),
        ('train = "https://me:x@host/s/token/"', 'train = "https://***@host/***"'),
        ("https://host/token?dl=1#val", "https://host/***?dl=1#val"),
        ("https://host/a.tar, hf://datasets/me/set", "https://host/a.tar, hf://datasets/me/set"),
    ],
)
def test_what_is_shared_has_no_folder_of_a_web_address(text, expected):
    assert shareable(text) == shareable(expected) == expected


@given(st.text("aZ09%/+=@:#?!$'-_.", max_size=12))
def test_no_password_or_signature_survives(rest):
    signature = rest.replace("#", "").replace("@", "")
    assert cleaned(f"see https://me:x{rest}@host/a.tar?sig={signature}x now") == "see https://***@host/a.tar?*** now"
