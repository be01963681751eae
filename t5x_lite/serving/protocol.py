"""The bodies of TF Serving's REST API, whose row form is also Vertex AI's."""

from typing import Any

from t5x_lite.errors import UserError


def read_request(body: Any) -> tuple[list[Any], str]:
    """A request's instances, and the key that their answers go under."""
    if not isinstance(body, dict) or ("instances" in body) == ("inputs" in body):
        raise UserError('The body must be an object with either "instances" or "inputs".')
    if (signature := body.get("signature_name")) not in (None, "", "serving_default"):
        raise UserError(f"No signature {signature!r:.60}; the only one is serving_default.")
    key, answer_key = ("inputs", "outputs") if "inputs" in body else ("instances", "predictions")
    instances = body[key]
    if key == "inputs" and isinstance(instances, dict):
        instances = _rows(instances)
    if not isinstance(instances, list):
        raise UserError(f'"{key}" must be a list, not {instances!r:.60}.')
    return instances, answer_key


def _rows(columns: dict[str, Any]) -> list[dict[str, Any]]:
    lists = list(columns.values())
    if not lists or not all(isinstance(x, list) and len(x) == len(lists[0]) for x in lists):
        raise UserError('Each of the "inputs" must be a list with one entry for every example.')
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def available(version: int) -> dict[str, Any]:
    """The status of a model that is ready."""
    status = {"error_code": "OK", "error_message": ""}
    state = {"version": str(version), "state": "AVAILABLE", "status": status}
    return {"model_version_status": [state]}
