"""The page at `/docs`. It has its own sign-in form, because a Function URL renames `WWW-Authenticate`."""

DOCS_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Aether API</title>
<link rel="stylesheet" href="https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui.css">
<script src="https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui-bundle.js"></script>
<style>
  form { font-family: system-ui, sans-serif; max-width: 20rem; margin: 15vh auto }
  input, button { box-sizing: border-box; width: 100%; margin: 0.25rem 0 1rem; padding: 0.5rem }
</style>
<form method="post">
  <h1>Aether API</h1>
  <label>Username <input name="username" autocomplete="username" required autofocus></label>
  <label>Password <input name="password" type="password" autocomplete="current-password" required></label>
  <button>Sign in</button>
  <p role="alert"></p>
</form>
<div id="reference"></div>
<script>
  const form = document.querySelector("form");
  form.onsubmit = async (event) => {
    event.preventDefault();
    const username = form.username.value.trim(), password = form.password.value.trim();
    const encoded = btoa(String.fromCharCode(...new TextEncoder().encode(`${username}:${password}`)));
    try {
      // "omit" suppresses the browser's own prompt after a 401.
      const options = {credentials: "omit", headers: {Authorization: `Basic ${encoded}`}};
      const response = await fetch("openapi.json", options);
      const body = await response.json();
      if (!response.ok) throw new Error(body.detail);
      const ui = SwaggerUIBundle({
        spec: body,
        dom_id: "#reference",
        validatorUrl: null,
        onComplete: () => ui.preauthorizeBasic("basic", username, password),
      });
      form.hidden = true;
    } catch (error) {
      form.querySelector("[role=alert]").textContent = error.message;
    }
  };
</script>
</html>
"""
