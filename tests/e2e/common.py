from certbot_dns_freens.freens import Challenge, Solver, load_settings

from ..lab.api import KEY
from ..lab.world import ZONE

NAME = f"_acme-challenge.{ZONE}"
VALUE = "LoqXcYV8q5ONbJQxbmR7SCTNo3tiAXDfowyjxAjEuX0"
OTHER = "-" + "b" * 42
STORED = f"{ZONE}: _acme-challenge TXT {VALUE}"
NO_WAIT = {"FREENS_PROPAGATION_TIMEOUT": "0"}
APEX_AND_WILDCARD = [ZONE, f"*.{ZONE}"]


def solver(progress=lambda line: None, **env):
    return Solver(load_settings(environ={"FREENS_API_KEY": KEY, **env}), progress=progress)


def many(count):
    return [Challenge(f"_acme-challenge.n{number}.{ZONE}", VALUE) for number in range(count)]


def names_written(lab):
    return [request.body["name"] for request in lab.api.calls("POST")]


def challenge_questions(lab):
    return [name for name in lab.resolver.questions() if "_acme-challenge" in name]
