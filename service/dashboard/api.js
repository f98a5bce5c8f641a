/** The service's HTTP API. All of it goes through `fetch`, as only that can send the token in a header. */

const TOKEN_KEY = "shardforge.token";

/** A refusal, or with status 0 the lack of any answer. */
export class ApiError extends Error {
  constructor(status, detail, diagnostics = []) {
    super(detail);
    this.status = status;
    this.diagnostics = diagnostics;
  }
}

async function send(path, options = {}) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const response = await fetch(`/v1${path}`, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (response.ok) return response;
  const problem = await response.json();
  throw new ApiError(response.status, problem.detail, problem.diagnostics);
}

export const getJson = async (path, signal) => (await send(path, { signal })).json();
