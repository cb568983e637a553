//! A software pipeline: a serial loop that reads one stage of its panels while an engine fills a later one.

use super::group::Group;
use super::panels::{Panel, Source};
use super::plan::Tiling;
use super::tiles::no_contraction;
use crate::error::Result;
use crate::uop::{AxisKind, Engine, Id, Op};

/// How the panels of a pipeline are filled.
pub(super) struct Filling<'a> {
    pub engine: Engine,
    /// Batches of that engine for other memory, which the first step waits for too.
    pub earlier: &'a [Id],
}

impl<'a> Filling<'a> {
    pub fn by_items(earlier: &'a [Id]) -> Self {
        Self { engine: Engine::Copy, earlier }
    }
}

impl Group<'_, '_> {
    /// The batch that fills a stage of every panel with a step, once `earlier` has run.
    fn fill_all(
        &mut self,
        panels: &[(&Panel, Source)],
        engine: Engine,
        [stage, step, steps]: [Id; 3],
        earlier: &[Id],
    ) -> Result<Id> {
        let fill = |(panel, source): &(&Panel, Source)| {
            let memory = if earlier.is_empty() { panel.memory } else { self.after(panel.memory, earlier) };
            match engine {
                Engine::Box => self.box_copy(panel, memory, source, [stage, step]).ok_or_else(no_contraction),
                _ => self.fill(panel, memory, source, stage, [step, steps]),
            }
        };
        let fills = panels.iter().map(fill).collect::<Result<Vec<Id>>>()?;
        Ok(self.start(engine, &fills))
    }

    /// Runs `steps` steps, and then waits for the fills that none has read. `consume` gets the loop's range and what a
    /// step must follow, the stage to read and the panels' memory. It returns the statements to run before the items start the next
    /// fills, and those to run after.
    pub fn pipeline(
        &mut self,
        panels: &[(&Panel, Source)],
        tiling: Tiling,
        steps: Id,
        Filling { engine, earlier }: Filling,
        consume: impl FnOnce(&mut Self, [Id; 2], Id, &[Id]) -> Result<[Vec<Id>; 2]>,
    ) -> Result<Id> {
        let (step, mut earlier) = (self.range_to(steps, AxisKind::Serial), earlier.to_vec());
        for stage in 0..tiling.ahead {
            let stage = self.number(stage);
            earlier = vec![self.fill_all(panels, engine, [stage, stage, steps], &earlier)?];
        }
        earlier.push(step);
        let ahead = self.by(Op::Add, step, tiling.ahead);
        let [read, filled] = [step, ahead].map(|step| self.by(Op::FloorMod, step, tiling.stages));
        // The box engine waits for all items by itself. Fills by the items need a barrier, which also frees their stage.
        let (ready, fills) = if engine == Engine::Box {
            let fills = self.fill_all(panels, engine, [filled, ahead, steps], &earlier)?;
            (self.wait(engine, tiling.ahead, &[fills]), None)
        } else {
            let arrived = self.wait(engine, tiling.ahead - 1, &earlier);
            let ready = self.barrier(&[arrived]);
            (ready, Some(self.fill_all(panels, engine, [filled, ahead, steps], &[ready])?))
        };
        let memories: Vec<Id> = panels.iter().map(|(panel, _)| self.after(panel.memory, &[ready])).collect();
        let [before, after] = consume(self, [step, ready], read, &memories)?;
        let all = self.end(&[vec![ready], before, Vec::from_iter(fills), after].concat(), &[step]);
        Ok(self.wait(engine, 0, &[all]))
    }
}
