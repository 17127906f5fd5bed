// Builds elements. Strings become text nodes, so nothing from a model is ever read as markup.

export const byId = (id) => document.getElementById(id);

export const element = (tag, ...rest) => filled(document.createElement(tag), ...rest);

export const shape = (tag, ...rest) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

function filled(node, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(2)) if (child) node.append(child);
  return node;
}

export const card = (title, ...children) =>
  element("section", { class: "card", "aria-label": title }, element("h2", {}, title), ...children);

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, rows.map((cells) => row("td", cells)));
  return element("table", {}, element("thead", {}, row("th", headings)), body);
}

/** Buttons of which one is pressed, at first `first`. */
export function choice(label, names, onChoose, first = names[0]) {
  const buttons = names.map((name) =>
    element("button", { type: "button", "aria-pressed": name === first }, name),
  );
  for (const button of buttons) {
    button.onclick = () => {
      for (const each of buttons) each.setAttribute("aria-pressed", each === button);
      onChoose(button.textContent);
    };
  }
  return element("div", { class: "choice", role: "group", "aria-label": label }, buttons);
}

const shownFrom = new WeakMap();

/** Rebuilds only when `data` differs, so that polling disturbs neither focus nor a selection. */
export function show(parent, data, build) {
  const text = JSON.stringify(data);
  if (shownFrom.get(parent) === text) return;
  shownFrom.set(parent, text);
  const href = parent.querySelector("a:focus")?.href;
  const edited = [...parent.querySelectorAll("textarea")].indexOf(document.activeElement);
  parent.replaceChildren(...[build()].flat().filter(Boolean));
  [...parent.querySelectorAll("a")].find((link) => link.href === href)?.focus();
  parent.querySelectorAll("textarea")[edited]?.focus();
}
