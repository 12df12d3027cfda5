"""A mock OpenAI-compatible endpoint on the loopback interface."""

import json
import re
import socket

from werkzeug import Response


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def build_completion(content, finish_reason="stop", refusal=None):
    message = {"role": "assistant", "content": content, "refusal": refusal}
    body = {
        "id": "1",
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
    }
    return Response(json.dumps(body), content_type="application/json")


def build_error_response(status, message="It failed.", code=None):
    body = json.dumps({"error": {"message": message, "code": code}})
    return Response(body, status, {"retry-after-ms": "1"}, content_type="application/json")


def get_last_message_text(request):
    content = request.get_json()["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def respond_sensibly(request):
    """Return a well-formed response to each kind of prompt, independent of the image."""
    text = get_last_message_text(request)
    if "text-to-image" in text:
        attribute = re.search(r"only this: (.+?)\.", text)[1]
        return build_completion(
            "Here you are:\n" + "\n".join(f'{index}. "{attribute} in style {index}"' for index in range(1, 6))
        )
    if "object: yes" in text:
        return build_completion("- table: no\n- snow: no\n- wicker basket: No.\n- moss: no\n- stalk: yes\n- fruit: no")
    if "synonyms" in text:
        return build_completion("fruit")
    if re.search("apple|leaf|plum", text):
        return build_completion("- smooth skin\n- stalk\n- veins\n- glossy surface")
    return build_completion("1. **Table**: wooden\n2. Snow\n3. A wicker basket\n4. Moss\n5. Stalk\n6. Fruit")


def serve_chat_completions(httpserver, handler=respond_sensibly):
    """Register `handler` for chat completions, and return the `mllm` settings that use it."""
    httpserver.expect_request("/v1/chat/completions", "POST").respond_with_handler(handler)
    return {"base_url": httpserver.url_for("/v1"), "model": "mock"}
