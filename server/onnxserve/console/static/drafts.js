// What has been typed. It outlives the try-it panel, which is rebuilt when the model changes.

const byAddress = new Map();

/** The newest version's drafts follow it through updates, as its page does. */
export function draftsOf({ name, version }) {
  const address = `${name}/${version}`;
  if (!byAddress.has(address)) byAddress.set(address, new Map());
  return byAddress.get(address);
}

/** Keeps a field's value under `key`. Returns the function that puts `initial` back. */
export function drafted({ drafts, changed }, key, field, initial) {
  field.value = drafts.get(key) ?? initial;
  field.oninput = () => {
    drafts.set(key, field.value);
    changed();
  };
  return () => {
    drafts.delete(key);
    field.value = initial;
  };
}
