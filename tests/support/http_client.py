"""A minimal HTTP client that stores one cookie and does not follow redirects."""

import json
from http.client import HTTPConnection, HTTPSConnection
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit


class HttpResponse(NamedTuple):
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class HttpClient:
    def __init__(self, url, tls_context=None, **headers):
        self.url, self.tls_context, self.headers = url, tls_context, headers

    def send_request(self, method, path, body=None, **headers):
        """In the keywords of `headers`, `_` stands for `-`. A value of None omits the header."""
        netloc = urlsplit(self.url).netloc
        connection = HTTPSConnection(netloc, context=self.tls_context) if self.tls_context else HTTPConnection(netloc)
        request_headers = {name.replace("_", "-"): value for name, value in (self.headers | headers).items() if value}
        connection.request(method, path, body, request_headers)
        with connection.getresponse() as raw_response:
            response = HttpResponse(raw_response.status, raw_response.headers, raw_response.read().decode())
        connection.close()
        if cookie := response.headers["set-cookie"]:
            self.headers["Cookie"] = cookie.partition(";")[0]
        return response

    def get(self, path, **headers):
        return self.send_request("GET", path, **headers)

    def post(self, path, body=None, **headers):
        return self.send_request("POST", path, json.dumps(body), Content_Type="application/json", **headers)

    def submit_form(self, path, fields=(), **headers):
        """POST `fields` with the headers of a same-origin form submission."""
        form_headers = {"Content_Type": "application/x-www-form-urlencoded", "Origin": self.url}
        return self.send_request("POST", path, urlencode(fields), **form_headers | headers)
