// The controls of review.html. A decision is what goes in the column `correct_label`.

const element = (id) => document.getElementById(id);
const settings = JSON.parse(element("review-settings").textContent);
const { classes, columns, drop, earlier, pageSize } = settings;
const cards = [...document.querySelectorAll("#review article")];
const form = element("other");
const field = form.querySelector("input");
const decisions = new Map();
let shownPage = 0;

// A card's key follows from its picture, name and label, so a later report finds the decision too.
const storageKey = (card) => `discreta.decision.${card.dataset.key}`;
const historyKey = `discreta.history.${cards[0].dataset.key}.${cards.length}`;

function stored(use) {
  try {
    return use(localStorage);
  } catch {
    element("unsaved").hidden = false;
    return null;
  }
}

// Each entry is a card's key and the decision that it had before.
const history = stored((storage) => JSON.parse(storage.getItem(historyKey))) ?? [];

function choiceOf(card) {
  const { label, suggested } = card.dataset;
  const named = new Map([[suggested, "change"], [label, "keep"], [drop, "drop"]]);
  return decisions.has(card) ? (named.get(decisions.get(card)) ?? "other") : null;
}

function paint(card) {
  const choice = choiceOf(card);
  const states = { keep: "kept", change: "changed", other: "changed", drop: "dropped" };
  card.dataset.state = states[choice] ?? "";
  for (const button of card.querySelectorAll("[data-choice]")) {
    button.setAttribute("aria-pressed", button.dataset.choice === choice);
  }
  const other = card.querySelector("[data-choice=other]");
  other.textContent = choice === "other" ? decisions.get(card) : "Other";
}

function paintBar() {
  const counts = { kept: 0, changed: 0, dropped: 0 };
  for (const card of decisions.keys()) counts[card.dataset.state] += 1;
  element("tally").textContent =
    `${decisions.size} of ${cards.length} decided: ` +
    `${counts.kept} kept, ${counts.changed} changed, ${counts.dropped} dropped` +
    (earlier.length ? `; the file also gets ${earlier.length} from before` : "");
  element("undo").disabled = !history.length;
  element("download").disabled = !decisions.size && !earlier.length;
}

function showPage(page) {
  const pages = Math.ceil(cards.length / pageSize);
  for (const shown of [shownPage, page]) {
    for (const card of cards.slice(shown * pageSize, (shown + 1) * pageSize)) {
      card.hidden = shown !== page;
      paint(card);
    }
  }
  shownPage = page;
  element("page").textContent = `${page + 1} / ${pages}`;
  element("previous").disabled = page === 0;
  element("next").disabled = page === pages - 1;
}

function visit(index) {
  if (!cards[index]) return;
  showPage(Math.floor(index / pageSize));
  cards[index].focus({ preventScroll: true });
  cards[index].scrollIntoView({ block: "nearest" });
}

function load() {
  const allowed = new Set([...classes, drop]);
  for (const card of cards) {
    const decision = stored((storage) => storage.getItem(storageKey(card)));
    if (allowed.has(decision)) decisions.set(card, decision);
    else if (!decisions.delete(card)) continue;
    paint(card);
  }
  paintBar();
}

function set(card, decision) {
  if (decision === null) decisions.delete(card);
  else decisions.set(card, decision);
  stored((storage) => {
    if (decision === null) storage.removeItem(storageKey(card));
    else storage.setItem(storageKey(card), decision);
    storage.setItem(historyKey, JSON.stringify(history));
  });
  form.hidden = true;
  paint(card);
  paintBar();
}

function decide(card, decision) {
  history.push([card.dataset.key, decisions.get(card) ?? null]);
  set(card, decision);
}

function undo() {
  if (!history.length) return;
  const [key, decision] = history.pop();
  const index = cards.findIndex((card) => card.dataset.key === key);
  if (index < 0) return undo(); // it was in an earlier report
  set(cards[index], decision);
  visit(index);
}

function askForClass(card) {
  const list = element("classes");
  if (!list.children.length) for (const name of classes) list.append(new Option(name, name));
  card.append(form);
  form.hidden = false;
  field.value = "";
  field.setCustomValidity("");
  field.focus();
}

function choose(card, choice) {
  const { label, suggested } = card.dataset;
  if (choice === "other") askForClass(card);
  else decide(card, { keep: label, change: suggested, drop }[choice]);
}

// Text is quoted, with an apostrophe where a spreadsheet would see a formula.
const cell = (text) => `"${text.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;

function download() {
  const decided = cards.filter((card) => decisions.has(card));
  const entries = decided.map((card) => ({ ...card.dataset, correct_label: decisions.get(card) }));
  const rows = [...earlier, ...entries].map((entry) => columns.map((key) => entry[key] ?? ""));
  const text = [columns, ...rows].map((row) => `${row.map(cell).join(",")}\r\n`).join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
}

element("review").addEventListener("click", ({ target }) => {
  const card = target.closest("article");
  const choice = target.dataset.choice;
  if (!choice) return;
  if (choice === choiceOf(card) && choice !== "other") decide(card, null);
  else choose(card, choice);
});

element("review").addEventListener("keydown", (event) => {
  const card = event.target.closest("article");
  const index = cards.indexOf(card);
  const key = event.key.toLowerCase();
  const isCommand = event.ctrlKey || event.metaKey || event.altKey;
  if (form.contains(event.target)) {
    if (key !== "escape") return;
    form.hidden = true;
    return visit(index);
  }
  const grid = getComputedStyle(cards[0].parentElement);
  const across = grid.gridTemplateColumns.split(" ").length;
  const move = { arrowleft: -1, arrowright: 1, arrowup: -across, arrowdown: across }[key];
  const choice = { k: "keep", c: "change", o: "other", d: "drop" }[key];
  if (isCommand ? key === "z" && !event.shiftKey : key === "u") undo();
  else if (isCommand || !card || !(move || choice)) return;
  else if (move) visit(index + move);
  else if (!event.repeat) {
    choose(card, choice);
    if (choice !== "other") visit(index + 1);
  }
  event.preventDefault();
});

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const card = form.closest("article");
  const typed = field.value.trim().toLowerCase();
  const alike = classes.filter((name) => name.toLowerCase() === typed);
  const begun = classes.filter((name) => typed && name.toLowerCase().startsWith(typed));
  const meant = classes.includes(field.value) ? [field.value] : alike.length ? alike : begun;
  if (meant.length !== 1) {
    field.setCustomValidity("Choose one of the classes.");
    return field.reportValidity();
  }
  decide(card, meant[0]);
  visit(Math.min(cards.indexOf(card) + 1, cards.length - 1));
});

field.addEventListener("input", () => field.setCustomValidity(""));
element("undo").addEventListener("click", undo);
element("download").addEventListener("click", download);
element("previous").addEventListener("click", () => visit((shownPage - 1) * pageSize));
element("next").addEventListener("click", () => visit((shownPage + 1) * pageSize));
window.addEventListener("storage", load); // another tab has decided something

load();
const firstOpen = cards.findIndex((card) => !decisions.has(card));
showPage(Math.floor(Math.max(0, firstOpen) / pageSize));
