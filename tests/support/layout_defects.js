// Returns a description of each piece of visible text that is off the screen, clipped away or too narrow to read.
() => {
  const MIN_TEXT_WIDTH = 24;
  const main = document.querySelector('[data-testid="stMain"]');
  const defects = new Set();
  if (main.scrollWidth > main.clientWidth + 1) defects.add(`the page is ${main.scrollWidth} px wide`);
  const walker = document.createTreeWalker(main, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const text = walker.currentNode.data.trim();
    const parent = walker.currentNode.parentElement;
    if (!text || !parent.closest(".ae") || !parent.checkVisibility({visibilityProperty: true})) continue;
    const range = document.createRange();
    range.selectNodeContents(walker.currentNode);
    const box = range.getBoundingClientRect();
    let [left, right] = [box.left, box.right];
    let isInsideEllipsis = false;
    for (let element = parent; element !== main.parentElement; element = element.parentElement) {
      const style = getComputedStyle(element);
      if (style.overflowX === "visible" || style.display === "inline") continue;
      const clip = element.getBoundingClientRect();
      if (style.textOverflow === "ellipsis") {
        if (clip.width < Math.min(2 * MIN_TEXT_WIDTH, box.width) - 1) defects.add(`truncated to nothing: ${text.slice(0, 40)}`);
        [left, right, isInsideEllipsis] = [clip.left, clip.right, true];
      } else if (right > clip.right + 1 || left < clip.left - 1) {
        defects.add(`clipped: ${text.slice(0, 40)}`);
      }
    }
    const isOneCharacterPerLine = box.width < MIN_TEXT_WIDTH && range.getClientRects().length > 3;
    if (!isInsideEllipsis && isOneCharacterPerLine) defects.add(`too narrow: ${text.slice(0, 40)}`);
  }
  return [...defects];
}
