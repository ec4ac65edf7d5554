from ..lab.world import ZONE

NAME = f"_acme-challenge.{ZONE}"
VALUE = "LoqXcYV8q5ONbJQxbmR7SCTNo3tiAXDfowyjxAjEuX0"
OTHER = "-" + "b" * 42
STORED = f"{ZONE}: _acme-challenge TXT {VALUE}"
APEX_AND_WILDCARD = [ZONE, f"*.{ZONE}"]


def names_written(lab):
    return [request.body["name"] for request in lab.api.calls("POST")]


def challenge_questions(lab):
    return [name for name in lab.resolver.questions() if "_acme-challenge" in name]
