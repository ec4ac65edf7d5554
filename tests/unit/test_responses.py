"""Tests of how API responses are classified as errors."""

import json

import pytest

from certbot_dns_freens.freens import errors, load_settings
from certbot_dns_freens.freens.http import Response, check_response

SETTINGS = load_settings(environ={"FREENS_API_KEY": "secret"})


@pytest.mark.parametrize(
    ("status", "body", "error_type"),
    [
        (429, b"", errors.RateLimited),
        (403, "Rate limit exceeded", errors.RateLimited),
        (400, "rate_limit_exceeded", errors.RateLimited),
        (400, "Request was throttled.", errors.RateLimited),
        (404, b"<script src=lodash.throttle.js>", errors.WebPage),
        (403, b"<a href=/rate-limit>Slow down</a>", errors.WebPage),
        (409, "_acme-challenge.throttle exists", errors.ApiError),
        (400, "throttle.example.com is no zone", errors.ApiError),
        (400, "bad name: _acme-challenge.rate-limit", errors.ApiError),
        (200, b"\n<!DOCTYPE html>", errors.WebPage),
        (503, b"<html>", errors.Transient),
    ],
)
def test_failed_post_raises_the_matching_error_type(status, body, error_type):
    content = body if isinstance(body, bytes) else json.dumps({"error": body}).encode()
    with pytest.raises(errors.ApiError) as caught:
        check_response("POST", "/", Response(status, {}, content), SETTINGS)
    assert caught.type is error_type


@pytest.mark.parametrize(
    ("remedy", "lines"),
    [
        ("Choose one: (1) First. (2) Second.", ["Choose one:", "(1) First.", "(2) Second."]),
        ("Correct /etc/key (1) copy.ini.", ["Correct /etc/key (1) copy.ini."]),
    ],
)
def test_advice_is_split_at_numbered_items_but_not_inside_a_file_name(remedy, lines):
    assert errors.Diagnosis("Problem.", remedy).remedy_lines == lines
