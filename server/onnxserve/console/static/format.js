// Numbers and JSON, written for people.

const DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
export const TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s{}[\],:"]+/g;

export const number = (value) => DIGITS.format(value);
export const duration = (ms) => (ms < 999.5 ? `${number(ms)} ms` : `${number(ms / 1000)} s`);
export const count = (many, noun, plural = `${noun}s`) => `${many.toLocaleString("en")} ${many === 1 ? noun : plural}`;

export function bytes(size) {
  if (size < 1000) return count(size, "byte");
  return size < 999_500 ? `${number(size / 1000)} kB` : `${number(size / 1e6)} MB`;
}

/** Indents JSON token by token, so that every number keeps its digits. Flat lists stay on a line. */
export function indented(json) {
  const tokens = json.match(TOKENS) ?? [];
  const breaks = []; // For each open bracket, whether its members get a line each.
  const newline = () => `\n${"  ".repeat(breaks.length)}`;
  let text = "";
  tokens.forEach((token, at) => {
    if (token === "{" || token === "[") {
      const next = tokens[at + 1];
      breaks.push(token === "{" ? next !== "}" : next === "{" || next === "[");
      text += token + (breaks.at(-1) ? newline() : "");
    } else if (token === "}" || token === "]") {
      text += (breaks.pop() ? newline() : "") + token;
    } else if (token === ",") {
      text += breaks.at(-1) ? `,${newline()}` : ", ";
    } else {
      text += token === ":" ? ": " : token;
    }
  });
  return text;
}

/** Huge text would freeze the page's layout. */
export const shortened = (text, limit = 20_000) =>
  text.length <= limit
    ? text
    : `${text.slice(0, limit)}\n… and ${count(text.length - limit, "more character")}`;
