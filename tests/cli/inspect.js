// Added to a page under test: once it has loaded, replaces its body with JSON of what a reader would find.
const faults = [];
// In a narrower window a table may scroll.
const WIDE = 1240;
addEventListener("error", (event) => faults.push(event.message));
addEventListener("securitypolicyviolation", (event) => faults.push(`it asked for ${event.blockedURI}`));

const all = (root, selector) => [...root.querySelectorAll(selector)];
const texts = (root, selector) => all(root, selector).map((node) => node.textContent.trim());
const rows = (root) => all(root, "tr").map((row) => texts(row, "th, td"));

// A label's corners on the screen, without the room that its font keeps above and below the letters.
function corners(label) {
  const { x, y, width, height } = label.getBBox();
  const top = y + 0.15 * height;
  const bottom = y + 0.85 * height;
  const own = [[x, top], [x + width, top], [x + width, bottom], [x, bottom]];
  return own.map((corner) => new DOMPoint(...corner).matrixTransform(label.getScreenCTM()));
}

// Two rectangles are apart if they are along a side of either.
function overlap(first, second) {
  const sides = [first, second].flatMap(([a, b, c]) => [[b.x - a.x, b.y - a.y], [c.x - b.x, c.y - b.y]]);
  return sides.every(([dx, dy]) => {
    const [a, b] = [first, second].map((shape) => shape.map(({ x, y }) => x * dx + y * dy));
    return Math.min(...a) < Math.max(...b) && Math.min(...b) < Math.max(...a);
  });
}

function checkLabels(svg) {
  const frame = svg.getBoundingClientRect();
  const isInside = ({ x, y }) => x > frame.left - 1 && x < frame.right + 1 && y > frame.top - 1 && y < frame.bottom + 1;
  const labels = all(svg, "text").filter((label) => label.textContent.trim());
  const shapes = labels.map(corners);
  shapes.forEach((shape, index) => {
    const name = labels[index].textContent;
    if (!shape.every(isInside)) faults.push(`'${name}' is cut off`);
    const other = shapes.slice(0, index).findIndex((earlier) => overlap(shape, earlier));
    if (other >= 0) faults.push(`'${name}' covers '${labels[other].textContent}'`);
  });
}

function checkClutter() {
  for (const table of all(document, "table")) {
    const [headings, ...body] = table.rows;
    if (innerWidth >= WIDE && table.offsetWidth > table.parentNode.clientWidth) {
      faults.push(`the table of '${headings.cells[0].textContent}' is cut off`);
    }
    [...headings.cells].forEach((heading, column) => {
      if (body.every((row) => !row.cells[column].innerHTML)) faults.push(`column '${heading.textContent}' is empty`);
    });
  }
  if (all(document, "section").some((section) => section.innerText.trim() === section.firstChild.textContent)) {
    faults.push("a section is empty");
  }
  if (all(document, ".legend").some((legend) => legend.children.length < 2)) faults.push("a legend has one entry");
  if (all(document, ".rows").some((chart) => all(chart, ".bar, .stack").length === 1)) {
    faults.push("a chart has one bar");
  }
  const tiny = document.body.innerText.match(/\b0\.0\d+ [TG](FLOP|B)\/s/);
  if (tiny) faults.push(`${tiny[0]} has the wrong unit`);
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page is wider than the window");
  for (const link of all(document, "nav a")) {
    if (document.getElementById(link.hash.slice(1))?.firstChild.textContent !== link.textContent) {
      faults.push(`the link to '${link.textContent}' leads elsewhere`);
    }
  }
}

function panel() {
  const node = document.getElementById("panel");
  const name = node?.querySelector("h3")?.firstChild.textContent;
  return node && { name, findings: texts(node, "li"), rows: rows(node) };
}

function figure(node) {
  const isSlow = (cell) => !cell.classList.contains("slow0");
  return {
    section: node.closest("section").firstChild.textContent,
    caption: node.querySelector("figcaption").textContent,
    words: texts(node, "text, .rows > span:not([class])"),
    tooltips: texts(node, "path > title"),
    slow: all(node, ".map a").filter(isSlow).map((cell) => cell.firstChild.textContent),
  };
}

addEventListener("load", async () => {
  const isOnFirstScreen = (node) => node.checkVisibility() && node.getBoundingClientRect().bottom < 900;
  const seen = {
    faults,
    verdict: texts(document, "h1")[0],
    firstScreen: all(document, "header, .host:not(.ok), li, dd")
      .filter(isOnFirstScreen)
      .map((node) => node.title || node.textContent),
    sections: texts(document, "h2"),
    hosts: all(document, ".host").length,
    accused: all(document, ".host:not(.ok)").map((host) => host.title),
    findings: texts(document, "section > .findings li, details .findings li"),
    panel: panel(),
    planted: all(document, "#planted").length,
  };
  const last = all(document, ".host:not(.ok)").pop();
  if (last) {
    await new Promise((resume) => {
      addEventListener("hashchange", resume);
      last.click();
    });
    seen.lastPanel = panel();
  }
  all(document, "details").forEach((details) => (details.open = true));
  all(document, "svg").forEach(checkLabels);
  checkClutter();
  seen.figures = all(document, "figure").map(figure);
  seen.rows = rows(document);
  const escape = (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`;
  document.body.replaceChildren(JSON.stringify(seen).replace(/[<>&\u00a0]/g, escape));
});
