/** Hooks that bring data from the service into a component. */

import { useEffect, useState } from "./preact.js";

/** What `load(signal)` gives, as `{value}` or `{error}`; neither while it loads. It loads anew when `keys` change. */
export function useLoaded(load, keys) {
  const [state, setState] = useState({});
  useEffect(() => {
    const stop = new AbortController();
    load(stop.signal).then((value) => setState({ value }), (error) => setState({ error }));
    return () => stop.abort();
  }, keys);
  return state;
}
