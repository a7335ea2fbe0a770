"use strict";
// Draws the chosen host beside the fleet, from the data of panel.rs. Names only ever become text nodes.

const OPEN_CASES = 6;
const MOST_RANKS = 8;
const MOST_RANKS_BESIDE_STRIP = 5;
// With fewer ranks, the middle 90% would include the slowest.
const FEWEST_FOR_BAND = 20;

const fleet = JSON.parse(document.getElementById("fleet")?.textContent ?? "null");
const hasBand = fleet?.hosts.length > 1 && fleet.hosts.flatMap((host) => host.ranks).length >= FEWEST_FOR_BAND;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const slowdownOf = (testCase, { rank }) => testCase.slowdowns[rank] / 1000;

// 0 unless the verdict finds the rank slow.
function levelOf(testCase, rank) {
  if (!testCase.slow_ranks.includes(rank.rank)) return 0;
  return fleet.levels.filter((threshold) => slowdownOf(testCase, rank) >= threshold).length;
}

function figure(testCase, slowdown) {
  const value = testCase.is_rate ? testCase.median / slowdown : testCase.median * slowdown;
  return value >= 1000 ? value.toFixed(0) : String(value.toPrecision(3)).replace("1.00e+3", "1000");
}

// The middle 90% of the fleet as a band, and the host's ranks as dots. Slower is to the right, on a logarithmic scale.
function strip(testCase, ranks, longest) {
  const sorted = Uint32Array.from(testCase.slowdowns.filter(Boolean)).sort();
  const quantile = (share) => sorted[Math.round(share * (sorted.length - 1))] / 1000;
  const place = (slowdown) => Math.min(100, Math.max(0, 25 + (72 * Math.log(slowdown)) / Math.log(longest)));
  const band = element("u");
  band.style.left = `${place(quantile(0.05))}%`;
  band.style.right = `${100 - place(quantile(0.95))}%`;
  const dot = (rank) => {
    const node = element("i", `slow${levelOf(testCase, rank)}`);
    node.style.left = `${place(slowdownOf(testCase, rank))}%`;
    return node;
  };
  const dots = ranks.filter((rank) => slowdownOf(testCase, rank)).map(dot);
  return element("span", "strip", hasBand ? band : "", ...dots);
}

function rankHeading({ rank, status, about }) {
  const mark = status === "ok" ? "" : element("div", "", status);
  return element("th", status, mark, `rank ${rank}`, element("small", "", about));
}

function rankCell(testCase, rank) {
  const slowdown = slowdownOf(testCase, rank);
  if (!slowdown) return element("td");
  const level = levelOf(testCase, rank);
  const cell = element("td", level ? `slow${level}` : "", figure(testCase, slowdown));
  cell.title = `${slowdown.toFixed(2)}× as long as the healthy median`;
  return cell;
}

// The host's cases, those in which it is slowest first.
function comparison(host) {
  const worstIn = (testCase) => Math.max(...host.ranks.map((rank) => slowdownOf(testCase, rank)));
  const worstLevel = (testCase) => Math.max(...host.ranks.map((rank) => levelOf(testCase, rank)));
  const cases = fleet.cases.filter((testCase) => worstIn(testCase) > 0);
  if (!cases.length) return [];
  cases.sort((a, b) => worstLevel(b) - worstLevel(a) || a.place - b.place);
  const worstOf = (rank) => Math.max(...cases.map((testCase) => slowdownOf(testCase, rank)));
  const isOk = ({ status }) => status === "ok";
  const slowest = [...host.ranks].sort((a, b) => isOk(a) - isOk(b) || worstOf(b) - worstOf(a)).slice(0, MOST_RANKS);
  const ranks = host.ranks.filter((rank) => slowest.includes(rank));
  const hasStrips = ranks.length <= MOST_RANKS_BESIDE_STRIP;
  const longest = Math.max(1.3, ...cases.map(worstIn));
  const headings = element(
    "tr",
    "",
    element("th", "words", "case"),
    element("th", "", "healthy median"),
    ...ranks.map(rankHeading),
    hasStrips ? element("th", "words", "slower →", hasBand ? element("small", "", "band: 90% of the fleet") : "") : "",
  );
  const row = (testCase, index) =>
    element(
      "tr",
      index < OPEN_CASES ? "" : "rest",
      element("td", "words", testCase.title),
      element("td", "", `${figure(testCase, 1)} ${testCase.unit}`),
      ...ranks.map((rank) => rankCell(testCase, rank)),
      hasStrips ? element("td", "", strip(testCase, host.ranks, longest)) : "",
    );
  const table = element("table", "folded", headings, ...cases.map(row));
  const parts = [element("div", "table", table)];
  if (ranks.length < host.ranks.length) {
    parts.push(element("p", "note", `The slowest ${ranks.length} of its ${host.ranks.length} ranks.`));
  }
  if (fleet.took_turns) {
    parts.push(element("p", "note", "Where ranks took turns on a core or a GPU, none is marked as slow."));
  }
  if (cases.length > OPEN_CASES) {
    const button = element("button", "", `${cases.length - OPEN_CASES} more cases`);
    button.onclick = () => {
      table.classList.remove("folded");
      button.remove();
    };
    parts.push(button);
  }
  return parts;
}

function show(index, { withFindings }) {
  const host = fleet.hosts[index];
  const copy = (number) => {
    const original = document.getElementById(`finding-${number}`);
    const parts = [...original.querySelectorAll("b, .message")].flatMap((part) => [part.cloneNode(true), " "]);
    return element("li", original.className, ...parts);
  };
  const title = [host.name, " ", element("span", `tag ${host.status}`, host.status), element("small", "", host.about)];
  const findings = element("ul", "findings", ...(withFindings ? host.findings.map(copy) : []));
  const panel = document.getElementById("panel");
  panel.replaceChildren(element("h3", "", ...title), findings, ...comparison(host));
  panel.className = "open";
  document.querySelector(".host.chosen")?.classList.remove("chosen");
  document.querySelector(`.host[href="#host-${index}"]`)?.classList.add("chosen");
  return panel;
}

function follow(hash) {
  const index = hash.match(/^#host-(\d+)$/)?.[1];
  if (!fleet?.hosts[index]) return false;
  show(index, { withFindings: true }).scrollIntoView({ block: "nearest" });
  return true;
}

addEventListener("beforeprint", () => {
  for (const list of document.querySelectorAll("details > .findings")) list.parentNode.open = true;
});
addEventListener("hashchange", () => follow(location.hash));
// A second click on the same host changes no hash, and must still bring the panel into view.
addEventListener("click", ({ target }) => {
  if (target.closest("a")?.getAttribute("href") === location.hash) follow(location.hash);
});
if (!follow(location.hash) && fleet && fleet.first !== null) {
  // The worst host's findings head the list just above the panel. Without figures, the panel would add nothing.
  if (comparison(fleet.hosts[fleet.first]).length) show(fleet.first, { withFindings: false });
}
